"""The agent under the control Live: it runs the governor over a shim in its engine."""

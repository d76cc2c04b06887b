"""The demo, benchmarks, calibration and generators. None of it is installed."""

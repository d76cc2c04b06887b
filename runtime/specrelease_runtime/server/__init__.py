"""The front process: HTTP, the control port and text. It never imports torch."""

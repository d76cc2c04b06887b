"""The model server, whose speculation can be switched off between two rounds."""

"""Devices, precision, processes, files, logging and errors."""

"""Modules as files: the `.irfb` format, and the folder of shaders for programs in other languages."""

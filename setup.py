"""Build entry point; the metadata lives in setup.cfg."""

from setuptools import setup

setup()

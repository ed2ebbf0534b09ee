"""JPEG files. A baseline one with a seek table is decoded by region, and any other by libjpeg-turbo."""

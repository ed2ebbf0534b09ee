"""The files of a dataset: on disk, in archives or to be downloaded, and their reading as text or pickles."""

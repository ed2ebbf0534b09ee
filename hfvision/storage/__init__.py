"""The one door to URLs: reading, writing, retrying, keeping secrets out of messages, and the cache of remote files."""

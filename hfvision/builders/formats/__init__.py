"""One module or package for each format. The catalog takes in the `DATASETS` of every one that is here."""

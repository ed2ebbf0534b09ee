"""hfvision inside other libraries: `datasets`, WebDataset and the Trainer of `transformers`."""

"""Reading a checkpoint's files. It knows no model. Where the config and the tensors disagree, an error names both."""

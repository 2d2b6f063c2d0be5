"""Files of tensors, records and text."""

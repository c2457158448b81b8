"""A pretrained translator whose encoder also reads visual tokens."""

"""The only code that attaches hooks or runs a model for analysis."""

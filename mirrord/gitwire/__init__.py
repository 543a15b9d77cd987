"""The push protocol as parsers and encoders, with no I/O and no clock."""

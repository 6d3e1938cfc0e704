"""The things that can be explored. Each kind knows how it is started, called and printed."""

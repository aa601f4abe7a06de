"""Where kernel values come from: tiles of dense or sparse rows, the host, or a cache."""

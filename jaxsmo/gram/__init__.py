"""What kernel values are, whatever the hardware: their interface, centring and precision."""

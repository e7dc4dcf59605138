"""Every reported figure and warning, computed from raw samples outside the measured process."""

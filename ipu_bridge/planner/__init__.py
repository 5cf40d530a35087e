"""Estimate memory and time from a lowered graph alone, and spread it over IPUs."""

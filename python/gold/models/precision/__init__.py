"""Half precision and quantised weights, without their silent errors."""

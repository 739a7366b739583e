"""The speed and accuracy of autofocus on a real or simulated module."""

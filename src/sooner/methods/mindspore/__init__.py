"""The methods of MindSpore's Boost system."""

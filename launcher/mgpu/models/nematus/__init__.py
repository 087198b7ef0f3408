"""Nematus's attentional deep-transition GRU for translation."""

"""Turns a model into plans, and a graph of whatever no plan can hold."""

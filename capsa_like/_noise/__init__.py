"""The noise of a regression whose model has memorised its rows, or whose noise differs along a row."""

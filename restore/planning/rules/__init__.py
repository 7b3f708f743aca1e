"""The rules of the consistency groups other than git's. `snapshot` is the algorithm that they share."""

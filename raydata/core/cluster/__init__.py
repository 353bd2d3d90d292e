"""Ray's start, its nodes, the ordered map, and the child process for native code."""

"""Programs that are run as commands. Each call is a new process, on the files that the last left.

A Python command of this environment runs in a fork, which goes on with the simulation and then
sends its history back. Any other command is started for real, and asks our server.
"""

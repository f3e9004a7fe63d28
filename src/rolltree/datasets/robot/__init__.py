"""Episodes of robot actions, from LeRobot folders and from NumPy, HDF5, JSON and CSV files."""

from rolltree.datasets.robot.recording import Recording, Trajectory
from rolltree.datasets.robot.sources import read_actions

__all__ = ["Recording", "Trajectory", "read_actions"]

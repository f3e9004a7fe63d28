"""Users' files: tables of rows, tasks and images."""

from rolltree.datasets.images import load_image
from rolltree.datasets.sources import open_table
from rolltree.datasets.table import Table
from rolltree.datasets.tasks import Task, Tasks, load_tasks

__all__ = ["Table", "Task", "Tasks", "load_image", "load_tasks", "open_table"]

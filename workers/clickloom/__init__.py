"""clickloom from Python: data frames in, features and click predictions out.

    import clickloom

    project = clickloom.init("shop")
    project.ingest(clickloom.simulate(20_000))
    project.train()
    project.score(query="metal watch", user_id="u1", ads=["a1", "a2"])

Importing it loads no numerical library: each method imports its job when it is called.
"""

from importlib.metadata import version

from clickloom.project import Project, init, open
from clickloom.results import Evaluation, Report
from clickloom.simulation import simulate
from clickloom_models.errors import ClickloomError

__all__ = ["ClickloomError", "Evaluation", "Project", "Report", "init", "open", "simulate"]
__version__ = version("clickloom")

from graphlib import TopologicalSorter

import grimp


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions count too. A circle raises a CycleError that names its files."""
    graph = grimp.build_graph("nemo_lite", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "nemo_lite.config.parse" in imports["nemo_lite.commands.supervisor"]
    TopologicalSorter(imports).prepare()

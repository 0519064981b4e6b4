import pytest
from monai.bundle import ComponentLocator, ConfigParser

import monai_gpu


@pytest.mark.parametrize("name", ["Compose", "DataLoader", "ThreadDataLoader"])
def test_a_short_name_means_monais_class_and_the_full_one_ours(name):
    module = ComponentLocator().get_component_module_name(name)  # a list, if there are several
    assert module.startswith("monai.")
    target = {"_target_": f"monai_gpu.{name}"} | ({} if name == "Compose" else {"dataset": [1]})
    assert type(ConfigParser({"it": target}).get_parsed_content("it")) is getattr(monai_gpu, name)

"""One rank of a script that uses accelerate. It writes what it got to the folder that it is given."""

import json
import sys
from pathlib import Path

from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from monai.data import Dataset
from monai.transforms import Compose

from monai_gpu import ThreadDataLoader
from tests.data.resuming.support import seen
from tests.data.support import shift, zeros

accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))


def prepared(seed):
    set_seed(seed)
    data = Dataset(zeros(16), Compose([shift()]))
    options = {"device_transform": shift(), "repeats": 2, "num_workers": 1}
    return accelerator.prepare(ThreadDataLoader(data, batch_size=2, shuffle=True, **options))


loader, found = prepared(0), {}
found["epochs"] = [seen(loader), []]
for step, batch in enumerate(loader):
    found["epochs"][1] += seen([batch])
    if step == 2:
        state = loader.state_dict()
found["skipped"] = seen(accelerator.skip_first_batches(loader, 3))
loader = prepared(1)
loader.load_state_dict(state)
found["resumed"] = seen(loader)
accelerator.dataloader_config.dispatch_batches = True
try:
    prepared(0).state_dict()
except RuntimeError as error:
    found["dispatching"] = str(error)
Path(sys.argv[1], f"{accelerator.process_index}.json").write_text(json.dumps(found))
accelerator.end_training()

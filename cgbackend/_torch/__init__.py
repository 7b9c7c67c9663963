"""Every private torch API that cgbackend uses, by subject, so that a new release of torch is one folder's work."""

# ruff: noqa: F403
from cgbackend._torch.bad_values import *
from cgbackend._torch.blocks import *
from cgbackend._torch.branches import *
from cgbackend._torch.building import *
from cgbackend._torch.compat import *
from cgbackend._torch.cuda import *
from cgbackend._torch.dynamo import *
from cgbackend._torch.fakes import *
from cgbackend._torch.graphs import *
from cgbackend._torch.guards import *
from cgbackend._torch.hooks import *
from cgbackend._torch.inductor import *
from cgbackend._torch.memory import *
from cgbackend._torch.ops import *
from cgbackend._torch.recording import *
from cgbackend._torch.replacing import *
from cgbackend._torch.saving import *
from cgbackend._torch.tracing import *
from cgbackend._torch.unguarded import *
from cgbackend._torch.watching import *

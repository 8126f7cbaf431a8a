import sys

from support.handlers import ROOT

# Tests import the folder's own modules, which otherwise only its handler.py puts on the path.
sys.path.append(str(ROOT / "bert_oja_skillless"))

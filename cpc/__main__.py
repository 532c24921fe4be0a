from cpc.cli.main import script

script()

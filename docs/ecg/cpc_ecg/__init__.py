from cpc.plugin import hookimpl

CONTRACT = 1


@hookimpl
def register_modalities(register):
    register("ecg", "cpc_ecg.reader:ECG")

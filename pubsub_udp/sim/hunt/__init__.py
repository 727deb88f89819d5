"""The hunt looks for bugs in the whole system. A seed picks the brokers, the workload and the faults."""

"""The hash ring: each topic has one owner among the brokers, and replicas on the members after it.

The members agree on a *view*, which lists them for one *epoch* (`membership.py`). A topic's replicas follow
from the view by hashing (`placement.py`), and clients go straight to the owner. The owner sends each change
to its followers, and confirms a message once a majority of the replicas has it (`replication.py`).

When the owner dies, the others agree on a view without it. Each stores that view, stops taking changes of
older epochs, and reports its replicas to the new owners (`epoch_state.py`). Any two majorities overlap, so
the newest replica among a majority has every confirmed message (`handover.py`). The new owner fetches it,
brings its followers in sync, and serves the topic again (`clients.py`). `cluster.py` joins the parts.
"""

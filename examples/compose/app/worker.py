"""Ships each new order. It exits if the database is unreachable, and Compose then restarts it."""

import time

from database import query

while True:
    for order in query("UPDATE orders SET state = 'shipped' WHERE state = 'new' RETURNING id"):
        print(f"shipped order {order}", flush=True)
    time.sleep(1)

"""A support agent for a small shop, whose orders are in shop.db in the current folder."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass

import stopline

ORDERS = [("A1001", "kettle", 4200), ("A1002", "toaster", 2900), ("A1003", "teapot", 1850)]


@dataclass
class Order:
    id: str
    item: str
    cents: int


def open_shop() -> sqlite3.Connection:
    db = sqlite3.connect("shop.db", isolation_level=None)
    db.execute("CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, item TEXT, cents INTEGER)")
    # Nothing here stops a second refund of one order. That is left to Stopline.
    db.execute("CREATE TABLE IF NOT EXISTS refunds (order_id TEXT, cents INTEGER)")
    db.executemany("INSERT OR IGNORE INTO orders VALUES (?, ?, ?)", ORDERS)
    return db


@stopline.tool(risk="read_only")
def find_order(order_id: str) -> Order:
    """Look up what was bought in an order."""
    with closing(open_shop()) as db:
        row = db.execute("SELECT * FROM orders WHERE id = ?", (order_id,)).fetchone()
    if row is None:
        raise stopline.ToolError(f"There is no order {order_id}.")
    return Order(*row)


@stopline.tool(idempotency="unsafe_once", approval=True)
def refund(order_id: str) -> str:
    """Refund an order in full."""
    order = find_order(order_id)
    with closing(open_shop()) as db:
        db.execute("INSERT INTO refunds VALUES (?, ?)", (order.id, order.cents))
    return f"Refunded ${order.cents / 100:.2f} for the {order.item} in order {order.id}."


support = stopline.Agent(
    "support",
    instructions="You handle a shop's refunds. When a refund is done, tell the customer in one sentence.",
    tools=[find_order, refund],
)

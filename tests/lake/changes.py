from newsreel.client.blocking import inner
from newsreel.client.journals import change_table
from newsreel.client.tables import find_table
from newsreel.model.table_changes import Alteration
from newsreel.wire.messages import ChangeTable


def alter(client, name, **change):
    stamp = find_table(client, name).record.stamp
    inner(client).call(change_table, ChangeTable(0, name, Alteration(**change), stamp))

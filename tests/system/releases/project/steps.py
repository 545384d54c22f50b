def long_trips(trips):
    return trips.where("id > 1").select("id", "city")

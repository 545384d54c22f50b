tables:
  long_trips: {python: "steps.py:long_trips", from: trips}
  by_city:
    sql: SELECT city, count(*) AS trips, sum(id) AS total FROM long_trips GROUP BY city

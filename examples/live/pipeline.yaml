# Bike rides by station, in windows of ten seconds. demo.py publishes `bike_rides` and shows the result.
tables:
  rides_by_window:
    from: bike_rides
    # A ride may come this late and still count. A later one goes to `bad_rides`.
    watermark: {started: 1m}
    sql: |
      SELECT window.start, station, count(*) AS rides, avg(minutes) AS mean_minutes
      FROM bike_rides
      GROUP BY window(started, '10 seconds'), station
    expect:
      plausible: {check: mean_minutes BETWEEN 1 AND 120, otherwise: warn}
    dead_letters: bad_rides

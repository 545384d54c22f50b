openapi: 3.1.0
info:
  title: newsreel tables
  version: "1"
  description: >-
    Adds rows to a table, and reads its committed rows, as JSON in whatever framing the table is
    stored. Any broker serves any table.
servers:
  - url: /
security:
  - {}
  - bearer: []
paths:
  /~tables/{name}:
    parameters:
      - name: name
        in: path
        required: true
        description: The table.
        schema: {type: string}
    post:
      operationId: addRows
      summary: Add rows, all or none
      description: The token needs the capabilities list and append.
      parameters:
        - name: key
          in: query
          description: The key of every row, for a table that has no key column.
          schema: {type: string}
        - name: header
          in: query
          description: A header of every row, as NAME:VALUE. It may be repeated.
          schema:
            type: array
            items: {type: string, pattern: "^[^:]+:"}
        - name: metadata
          in: query
          description: Whether each row is a NewRecord, with a key and headers of its own.
          schema: {type: boolean, default: false}
        - name: Idempotency-Key
          in: header
          description: >-
            Requests to one table with the same key add their rows once. A key is kept for 24
            hours, or until 25,000 newer ones have come to the same coordinator.
          schema: {type: string, pattern: "^[ -~]{1,255}$"}
      requestBody:
        required: true
        description: Up to 64 MiB of JSON, which may be packed by gzip.
        content:
          application/json:
            schema:
              anyOf:
                - $ref: "#/components/schemas/Row"
                - $ref: "#/components/schemas/NewRecord"
                - type: array
                  items:
                    anyOf:
                      - $ref: "#/components/schemas/Row"
                      - $ref: "#/components/schemas/NewRecord"
          application/x-ndjson:
            schema: {type: string, description: One Row or NewRecord on each line.}
      responses:
        "200":
          description: All the rows are committed.
          headers:
            Idempotent-Replayed:
              description: Given if an earlier request with the same key added them.
              schema: {type: string, const: "true"}
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Added"}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Conflict"}
        "413":
          description: The body is too large. Nothing was added.
          content: &error
            application/json:
              schema: {$ref: "#/components/schemas/Error"}
        "415":
          description: The body is a form, CSV, or packed by something other than gzip.
          content: *error
        "422":
          description: The Idempotency-Key was used for another body or other parameters.
          content: *error
        "503": {$ref: "#/components/responses/Unavailable"}
        "504":
          description: >-
            The outcome is unknown: the table has all the rows, or none. A retry with the same
            Idempotency-Key is safe.
          content: *error
        default: {$ref: "#/components/responses/Other"}
    get:
      operationId: readRows
      summary: Read committed rows
      description: >-
        Each partition's rows come in order. Give at most one of since, last and position. The
        token needs the capabilities list and read.
      security:
        - {}
        - bearer: []
        - urlToken: []
      parameters:
        - name: since
          in: query
          description: >-
            beginning, head, a time such as 2024-01-31T12:00:00Z, or an age such as 36h. A time
            with no zone is in UTC.
          schema: {type: string, default: beginning}
        - name: last
          in: query
          description: Start with the table's newest rows, so many of them.
          schema: {type: integer, minimum: 0}
        - name: position
          in: query
          description: Start just after the row or event that had this position.
          schema: {$ref: "#/components/schemas/Position"}
        - name: follow
          in: query
          description: Whether to wait for more rows. By default events do, and lines do not.
          schema: {type: boolean}
        - name: metadata
          in: query
          description: Whether to send each row in a Record.
          schema: {type: boolean, default: false}
        - name: bad_records
          in: query
          description: What to do at a stored record that does not parse or fit.
          schema: {type: string, enum: [fail, skip], default: fail}
        - name: skip_gaps
          in: query
          description: Whether to go on past rows that were pruned or lost.
          schema: {type: boolean, default: false}
        - name: Last-Event-ID
          in: header
          description: The id of the last event that came. It overrides since, last and position.
          schema: {$ref: "#/components/schemas/Position"}
      responses:
        "200":
          description: The rows, as events if Accept names text/event-stream.
          headers:
            Newsreel-Position:
              description: For lines with metadata=true, the position before the first row.
              schema: {$ref: "#/components/schemas/Position"}
          content:
            application/x-ndjson:
              schema:
                type: string
                description: >-
                  A Row or a Record on each line. After a failure the last line is not JSON, and
                  the body has no end.
            text/event-stream:
              schema:
                type: string
                description: >-
                  The event start, whose data is a Place; a message for each Row or Record; and
                  last the event end with a Place, or error with an Error.
        "204":
          description: Last-Event-ID is that of an event after which no more can come.
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Conflict"}
        "410":
          description: The rows at this position were pruned or lost.
          content: *error
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Other"}
components:
  securitySchemes:
    bearer:
      type: http
      scheme: bearer
      description: From `newsreel tokens create`. A broker without keys needs none.
    urlToken:
      type: apiKey
      in: query
      name: token
      description: >-
        For event streams only. The token may only list and read, has a selector, and expires
        within an hour.
  responses:
    Invalid:
      description: A parameter is wrong, or a row is not JSON or does not fit the table.
      content: *error
    Unauthenticated:
      description: The token is missing, expired or forged.
      content: *error
    Forbidden:
      description: The token, a partition's flags or the page's origin does not allow this.
      content: *error
    NotFound:
      description: There is no such table, or the token does not cover it.
      content: *error
    Conflict:
      description: The table was made again, or the position is not one of this table.
      content: *error
    Unavailable:
      description: The cluster cannot serve this now. Nothing was added. Try again.
      content: *error
    Other:
      description: Any other failure.
      content: *error
  schemas:
    Row:
      description: >-
        An object with the table's columns. In a table of CSV with no schema it is an array, and in
        one of Protobuf with none a string of base64. A read of JSON with no schema gives whatever
        was stored.
    Key:
      description: Text or an integer. A key of another type is an object that names the type.
      type: [string, integer, boolean, array, object, "null"]
    HeaderValue:
      anyOf:
        - type: [string, "null"]
        - type: object
          required: [bytes]
          additionalProperties: false
          properties:
            bytes: {type: string, contentEncoding: base64}
    Headers:
      description: Pairs of a name and a value, in order. A name may repeat.
      type: array
      items:
        type: array
        minItems: 2
        maxItems: 2
        prefixItems:
          - type: string
          - $ref: "#/components/schemas/HeaderValue"
    NewRecord:
      description: The other members of a Record are allowed, and have no effect.
      type: object
      required: [value]
      properties:
        value: {$ref: "#/components/schemas/Row"}
        key: {$ref: "#/components/schemas/Key"}
        headers:
          anyOf:
            - $ref: "#/components/schemas/Headers"
            - type: [object, "null"]
              additionalProperties: {$ref: "#/components/schemas/HeaderValue"}
    Record:
      type: object
      required: [partition, number, time, key, headers, value, position]
      properties:
        value: {$ref: "#/components/schemas/Row"}
        partition: {type: string, description: The name of the row's journal.}
        number: {type: integer, format: int64, description: "Its number in the partition, from 0."}
        time: {type: string, format: date-time, description: When it was committed.}
        key: {$ref: "#/components/schemas/Key"}
        headers: {$ref: "#/components/schemas/Headers"}
        position: {$ref: "#/components/schemas/Position"}
    Position:
      description: A place in a table, to be passed back as it is. It needs no escaping in a URL.
      type: string
      pattern: "^[0-9a-z._~-]+$"
    Place:
      type: object
      required: [position]
      properties:
        position: {$ref: "#/components/schemas/Position"}
    Added:
      type: object
      required: [rows]
      properties:
        rows: {type: integer, minimum: 0}
    Error:
      type: object
      required: [error, status, message]
      properties:
        error: {type: string, description: "The name of its class, such as RecordError."}
        status: {type: integer, description: The status that stands for it.}
        message: {type: string, description: "The cause and the remedy, for people."}
        row: {type: integer, minimum: 1, description: "The row of the body, from 1."}
        line: {type: integer, minimum: 1, description: "The line of the body, from 1."}
        column: {type: string, description: The column at fault.}
        journal: {type: string, description: The partition at fault.}

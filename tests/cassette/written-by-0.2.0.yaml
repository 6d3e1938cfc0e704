interactions:
- request:
    body: '{"model":"gpt-4o","messages":[{"role":"user","content":"Plain?"}]}'
    headers:
      accept:
      - '*/*'
      content-length:
      - '66'
      content-type:
      - application/json
    method: POST
    uri: http://127.0.0.1:36337/v1/chat/completions
  response:
    body:
      string: '{"id": "chatcmpl-simulated", "object": "chat.completion", "created":
        0, "model": "gpt-4o", "choices": [{"index": 0, "message": {"role": "assistant",
        "content": "In one piece."}, "finish_reason": "stop"}]}'
    headers:
      content-type:
      - application/json
      date:
      - Sat, 02 Jan 2027 10:45:50 GMT
    status:
      code: 200
      message: OK
- request:
    body: '{"model":"gpt-4o","messages":[{"role":"user","content":"Streamed?"}],"stream":true}'
    headers:
      accept:
      - '*/*'
      content-length:
      - '83'
      content-type:
      - application/json
    method: POST
    uri: http://127.0.0.1:36337/v1/chat/completions
  response:
    body:
      string: 'data: {"id": "chatcmpl-simulated", "object": "chat.completion.chunk",
        "model": "gpt-4o", "choices": [{"index": 0, "delta": {"content": "In "}, "finish_reason":
        null}]}


        data: {"id": "chatcmpl-simulated", "object": "chat.completion.chunk", "model":
        "gpt-4o", "choices": [{"index": 0, "delta": {"content": "pieces."}, "finish_reason":
        null}]}


        data: {"id": "chatcmpl-simulated", "object": "chat.completion.chunk", "model":
        "gpt-4o", "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}


        data: [DONE]


        '
    headers:
      content-type:
      - text/event-stream
      date:
      - Sat, 02 Jan 2027 10:45:50 GMT
    status:
      code: 200
      message: OK
- request:
    body: '{"messages":[{"role":"user","content":[{"text":"Hi"}]}]}'
    headers:
      accept:
      - '*/*'
      content-length:
      - '56'
      content-type:
      - application/json
    method: POST
    uri: http://127.0.0.1:36337/model/arn%3Aaws%3Abedrock%3Aus-east-1%3A123456789012%3Aapplication-inference-profile%2Fabc123/converse
  response:
    body:
      string: '{"output": {"message": {"role": "assistant", "content": [{"text": "From
        Bedrock."}]}}, "stopReason": "end_turn"}'
    headers:
      content-type:
      - application/json
      date:
      - Sat, 02 Jan 2027 10:45:50 GMT
    status:
      code: 200
      message: OK
version: 1

# An agent on AWS Lambda, behind an HTTP API. See docs/deployment.md.
AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31

Parameters:
  AuthTokens:
    Type: String
    NoEcho: true
    MinLength: 3
    Description: name:token, with commas between buyers
  StoreUrl:
    Type: String
    NoEcho: true
    Default: ""
    Description: PostgreSQL or Redis. Without it, the agent answers reads and refuses bookings
  Server:
    Type: String
    Default: ""
    Description: module:attribute. Without it, the reference seller

Resources:
  Agent:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: build/
      Handler: adcp_http.aws.handler
      Runtime: python3.13
      MemorySize: 1024
      Timeout: 29 # the gateway waits 30 s
      Environment:
        Variables:
          MCP_AUTH_TOKENS: {Ref: AuthTokens}
          MCP_STORE_URL: {Ref: StoreUrl}
          MCP_SERVER: {Ref: Server}
          MCP_CALL_TIMEOUT_SECONDS: "25" # so that the agent, not Lambda, ends a slow call
      Events:
        Requests:
          Type: HttpApi
        Webhooks:
          Type: Schedule
          Properties:
            Schedule: rate(1 minute)

Outputs:
  Url:
    Value:
      Fn::Sub: https://${ServerlessHttpApi}.execute-api.${AWS::Region}.${AWS::URLSuffix}/mcp

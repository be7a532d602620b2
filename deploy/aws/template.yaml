# An agent on AWS Lambda, behind an HTTP API. See docs/deployment.md.
AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31

Parameters:
  AuthTokens:
    Type: String
    NoEcho: true
    Default: ""
    Description: name:token, with commas between buyers. Give this, JwtIssuer or both
  JwtIssuer:
    Type: String
    Default: ""
    Description: The OAuth issuer whose access tokens to accept
  JwtAudience:
    Type: String
    Default: ""
    Description: The aud of those tokens, usually the public URL of /mcp
  JwtClientIds:
    Type: String
    Default: ""
    Description: For tokens with no aud, such as Cognito's, the OAuth clients to accept
  RequiredScopes:
    Type: String
    Default: ""
    Description: The scopes that those tokens must have
  BasePath:
    Type: String
    Default: ""
    Description: The path that a custom domain maps to this API, such as /sales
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
          MCP_AUTH_JWT_ISSUER: {Ref: JwtIssuer}
          MCP_AUTH_JWT_AUDIENCE: {Ref: JwtAudience}
          MCP_AUTH_JWT_CLIENT_IDS: {Ref: JwtClientIds}
          MCP_AUTH_REQUIRED_SCOPES: {Ref: RequiredScopes}
          MCP_BASE_PATH: {Ref: BasePath}
          MCP_HELMET_HSTS: "true"
          MCP_HELMET_HSTS_MAX_AGE: "31536000"
          MCP_STORE_URL: {Ref: StoreUrl}
          MCP_SERVER: {Ref: Server}
          MCP_CALL_TIMEOUT_SECONDS: "25" # so that the agent, not Lambda, ends a slow call
      Events:
        Requests:
          Type: HttpApi # A REST API or a function URL would rename WWW-Authenticate.
        Webhooks:
          Type: Schedule
          Properties:
            Schedule: rate(1 minute)

Outputs:
  Url:
    Value:
      Fn::Sub: https://${ServerlessHttpApi}.execute-api.${AWS::Region}.${AWS::URLSuffix}/mcp

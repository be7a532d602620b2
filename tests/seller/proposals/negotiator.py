"""A buyer who negotiates, with AdCP 3.2's tools or through `get_products`."""

from tests.seller.buyer import Buyer

APRIL = {"start_date": "2030-04-01", "end_date": "2030-04-10"}
APRIL_TIMES = {"start_time": "2030-04-01T00:00:00Z", "end_time": "2030-04-11T00:00:00Z"}


def budgets(proposal):
    return {p["product_id"]: p["budget"] for p in proposal["commercial_terms"]["purchases"]}


def usd(amount):
    return {"amount": amount, "currency": "USD"}


class Negotiator(Buyer):
    async def ask(self, brief, *product_ids, dates=APRIL, **more):
        criteria = {"product_ids": list(product_ids), "offer_filters": dates} | more
        criteria = {name: value for name, value in criteria.items() if value}
        return await self.send("request_proposals", brief=brief, criteria=criteria or None)

    async def draft(self, *arguments, **more):
        reply = await self.ask(*arguments, **more)
        assert "proposals" in reply, reply
        return reply["proposals"][0]

    async def refine(self, *proposals, action="revise", **asked):
        each = [{"proposal_id": p["proposal_id"], "action": action, **asked} for p in proposals]
        reply = await self.send("refine_proposals", refinements=each)
        return reply.get("adcp_error") or reply["results"][0 if len(each) == 1 else slice(None)]

    async def revised(self, proposal, **asked):
        result = await self.refine(proposal, **asked)
        assert result.get("outcome") == "revised", result
        return result["proposals"][0]

    async def finalized(self, proposal):
        result = await self.refine(proposal, action="finalize")
        assert result.get("outcome") == "finalized", result
        return result["proposal"]

    async def held(self, *arguments, **more):
        return await self.finalized(await self.draft(*arguments, **more))

    async def accept(self, proposal, **more):
        named = {"proposal_id": proposal["proposal_id"]}
        named["proposal_terms_digest"] = proposal["terms_digest"]
        return await self.send("accept_proposal", **named | more)

    async def decline(self, proposal, reason="price", **more):
        declines = [{"proposal_id": proposal["proposal_id"], "reason": reason, **more}]
        return (await self.call("decline_proposals", declines=declines))["results"][0]

    async def search(self, brief, **more):
        return await self.call("get_products", buying_mode="brief", brief=brief, **more)

    async def search_again(self, proposal, *others, **asked):
        change = {"scope": "proposal", "proposal_id": proposal["proposal_id"], **asked}
        return await self.send("get_products", buying_mode="refine", refine=[change, *others])

    async def execute(self, proposal, amount, **more):
        order = self.order() | {"packages": None, "proposal_id": proposal["proposal_id"]}
        order |= APRIL_TIMES | {"total_budget": usd(amount)}
        return await self.send("create_media_buy", **order | more)

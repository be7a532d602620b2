import pytest

from adcp_http import HttpTransportOptions
from adcp_http.seller import Seller, SellerOptions
from tests.seller.buyer import Buyer
from tests.support.governance import GovernanceAgent


@pytest.fixture
async def seller():
    seller = Seller(SellerOptions(trusted_buyers=["*"]), store="memory://")
    yield seller
    await seller.close()


@pytest.fixture
async def reviewing():
    """A seller with the default settings, who trusts no buyer's creatives."""
    seller = Seller(store="memory://")
    yield seller
    await seller.close()


@pytest.fixture
def sandbox(seller):
    seller.bind(
        HttpTransportOptions(sandbox=True, sandbox_callers=["tester"], outbound_loopback_only=True)
    )
    return seller


@pytest.fixture(params=["3.0", "3.1", "3.2"])
def any_buyer(request, seller):
    return Buyer(seller, release=request.param)


@pytest.fixture
def buyer(seller):
    return Buyer(seller)


@pytest.fixture
def trusted_agent(tmp_path, monkeypatch):
    with GovernanceAgent(tmp_path) as agent:
        monkeypatch.setenv("SSL_CERT_FILE", str(agent.certificate))
        yield agent


@pytest.fixture
def governance_agent(seller, trusted_agent):
    """One that `seller` can reach."""
    seller.bind(HttpTransportOptions(outbound_loopback_only=True))
    return trusted_agent

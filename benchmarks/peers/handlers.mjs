// ../handlers.py in JavaScript. The harness checks that both give the same replies.
import { randomUUID } from "node:crypto";

const times = (count, make) => {
  const items = [];
  for (let n = 0; n < count; n++) items.push(make(n));
  return items;
};

const price = (name, currency, amount) => ({
  pricing_option_id: name,
  pricing_model: "cpm",
  currency,
  fixed_price: amount,
});

const plainProduct = (number) => ({
  product_id: `product_${number}`,
  name: `Pre-roll ${number}`,
  description: "Video before every story, on desktop and mobile",
  publisher_properties: [{ publisher_domain: "news.example", selection_type: "all" }],
  format_ids: [{ agent_url: "https://creative.example/", id: "video_30s" }],
  format_options: [
    {
      format_kind: "video_hosted",
      params: { duration_ms_exact: 30000 },
      v1_format_ref: [{ agent_url: "https://creative.example/", id: "video_30s" }],
    },
  ],
  delivery_type: "non_guaranteed",
  pricing_options: [price("cpm", "USD", 12.5 + number)],
  reporting_capabilities: {
    available_reporting_frequencies: ["daily"],
    expected_delay_minutes: 60,
    timezone: "UTC",
    supports_webhooks: false,
    available_metrics: ["impressions", "spend"],
    date_range_support: "date_range",
  },
});

function richProduct(number) {
  let tree = null;
  for (let depth = 0; depth < 12; depth++) tree = { depth, label: "地域", parent: tree };
  const segments = {};
  for (let n = 0; n < 40; n++) segments[`segment_${n}`] = n % 3 ? null : [n, "größe", true];
  return {
    ...plainProduct(number),
    name: `動画広告 ${number} 🎬`,
    description: 'Vidéo "premium"\n\tفيديو قبل كل قصة \\ видео '.repeat(6),
    pricing_options: times(8, (n) => price(`cpm_${n}`, "EUR", n + 0.25)),
    ext: { acme: { tree, segments } },
  };
}

export const mediaBuyHandlers = {
  async getProducts(request) {
    const [count, shape] = request.brief.split(" ");
    const product = shape === "rich" ? richProduct : plainProduct;
    return { products: times(Number(count), product), cache_scope: "public" };
  },
  createMediaBuy: async (request) => ({
    media_buy_id: `mb_${randomUUID()}`,
    media_buy_status: "pending_creatives",
    confirmed_at: "2030-01-01T00:00:00Z",
    revision: 1,
    packages: request.packages.map(({ budget }, n) => ({ package_id: `package_${n}`, budget })),
  }),
  syncCreatives: async (request) => ({
    creatives: request.creatives.map(({ creative_id }) => ({ creative_id, action: "created" })),
  }),
};

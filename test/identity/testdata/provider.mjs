// @ts-check
// Runs oidc-provider on loopback: node provider.mjs MODULE PORT MIRROR_URL DIRECTORY.
// Any password is accepted. An account exists while DIRECTORY has a file of its name, which lists its groups.
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";

const [modulePath, port, mirrorURL, directory] = process.argv.slice(2);
const { default: Provider } = await import(modulePath);

/**
 * @param {unknown} _context
 * @param {string} name
 * @returns {{accountId: string, claims: () => object} | undefined}
 */
function findAccount(_context, name) {
  const path = join(directory, name);
  if (!existsSync(path)) return undefined;
  return { accountId: name, claims: () => ({ sub: name, email: `${name}@acme.test`, groups: readFileSync(path, "utf8").split(",") }) };
}

new Provider(`http://127.0.0.1:${port}`, {
  clients: [
    {
      client_id: "offing",
      application_type: "native",
      token_endpoint_auth_method: "none",
      redirect_uris: ["http://127.0.0.1:7448/callback", `${mirrorURL}/dashboard/callback`],
      grant_types: ["authorization_code", "urn:ietf:params:oauth:grant-type:device_code"],
    },
  ],
  claims: { email: ["email"], groups: ["groups"] },
  conformIdTokenClaims: false,
  features: { deviceFlow: { enabled: true } },
  findAccount,
}).listen(Number(port), "127.0.0.1");

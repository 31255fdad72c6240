// The page's own labels. Findings stay in English, so that they can be searched for.
import { app } from "../../scripts/app.js";

const CHINESE = {
  "All clear.": "一切正常。",
  Problem: "问题",
  Warning: "警告",
  Note: "提示",
  Copy: "复制",
  Copied: "已复制",
  "Copy for a bug report": "复制为错误报告",
  "Run the self-test again": "重新自检",
  "Clear demotions": "清除降级记录",
  Details: "详情",
  "What ran": "实际运行",
  Backends: "后端",
  Backend: "后端",
  Hooks: "挂钩",
  Environment: "环境",
  Time: "耗时",
  Error: "误差",
  calls: "次调用",
  "Sparse layers": "稀疏层",
  Layer: "层",
  Share: "计算比例",
  Worst: "最大误差",
  "Sparse calls": "稀疏调用",
  "Dense calls": "稠密调用",
  "Last ran": "上次运行",
  "No problem found in what the router can see.": "在路由器能看到的范围内未发现问题。",
  "No attention ran under it last time.": "上次运行时，没有注意力计算由它决定。",
  "Not run yet": "尚未运行",
  "No attention has run yet.": "尚未运行任何注意力计算。",
  "Run the workflow to see the result here.": "运行工作流后，结果会显示在这里。",
  "Checking this install...": "正在检查当前安装……",
};

export function t(text) {
  return app.extensionManager?.setting.get("Comfy.Locale") === "zh"
    ? (CHINESE[text] ?? text)
    : text;
}
